{
 "version": 1,
 "name": "sample",
 "nodes": [
  {
   "name": "a",
   "workdir": "/srv/llmgw-sample/node-a",
   "local": true,
   "python": "/usr/bin/python3"
  }
 ],
 "engines": {
  "llamacpp": {
   "command": [
    "/usr/bin/python3",
    "/srv/llmgw-sample/engine.py"
   ]
  }
 },
 "policy": {
  "max_backoff": "1s",
  "park_after": 1
 }
}