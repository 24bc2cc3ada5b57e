"""What to do at a given load. Plain Python: no torch, no SGLang and nothing else of specdial."""
