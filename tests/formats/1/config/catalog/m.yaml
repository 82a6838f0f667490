{
 "name": "m",
 "source": "/srv/llmgw-sample/tiny.gguf",
 "replicas": 1,
 "profiles": [
  {
   "name": "p",
   "engine": "llamacpp"
  }
 ]
}