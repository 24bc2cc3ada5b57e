"""A small EAGLE-3 trainer for a Llama target, sized for a CPU. Run it with scripts/train-draft."""
