version: 1
name: facts
nodes:
  - {name: local, local: true}
