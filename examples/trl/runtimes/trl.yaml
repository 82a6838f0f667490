# Supervised fine-tuning with TRL. A job's args are TRL's own options.
name: trl
torch: true
command: [python, -m, torch.distributed.run, scripts/sft.py]
files: [scripts]
requirements: [trl==1.21.0]
