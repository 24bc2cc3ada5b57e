"""Which CUDA graphs each depth gets, the memory that they take, and their capture."""
