"""The dry run: SGLang's CUDA branches and its kernels' compilers, on a machine with no GPU."""
