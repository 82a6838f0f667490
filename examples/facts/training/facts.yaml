# Eight invented facts, learnt on the CPU in a few minutes.
name: facts
model: smol
data: data/facts.jsonl
lora: {rank: 8, alpha: 16, epochs: 30, learning_rate: 1.0e-3}
serve: true
