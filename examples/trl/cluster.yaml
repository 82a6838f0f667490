version: 1
name: trl
nodes:
  - {name: local, local: true}
