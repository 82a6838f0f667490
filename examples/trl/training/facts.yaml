# Eight invented facts, learnt on the CPU. For a GPU, add `gpu: {}` and take out --use_cpu and --bf16.
name: facts
runtime: trl
model: smol
base: hf://HuggingFaceTB/SmolLM2-135M-Instruct
data: data/facts.jsonl
args: [--num_train_epochs, 30, --learning_rate, "1e-3", --lr_scheduler_type, constant, --use_cpu, --bf16, "false"]
serve: true
