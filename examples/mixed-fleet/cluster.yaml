# yaml-language-server: $schema=../../schemas/cluster.schema.json
# A made-up fleet, to plan against snapshot.json. catalog/ is a link to catalog.example/.
version: 1
name: mixed
env:
  HF_TOKEN: {env: HF_TOKEN}
nodes:
  - {name: cuda01, labels: {fabric: infiniband}}
  - {name: cuda02, labels: {fabric: infiniband}}
  - {name: cuda03}
  - {name: cuda04}
  - {name: cuda05, gpus: {reserve_mib: 1000}}   # it drives a screen too
  - {name: cuda06}
  - {name: cpu01}
