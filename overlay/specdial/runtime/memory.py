"""How much device memory the graphs of off steps need."""

MIB = 1 << 20


def plain_graph_bytes(sizes: list[int], context: int, vocabulary: int, hidden: int) -> int:
    """An upper estimate from SGLang's and FlashInfer's allocations. Activations are not in it:
    SGLang's own reserve already covers plain decoding's largest graph."""
    largest = max(sizes)
    kv_indices = largest * context * (8 + 4)  # the backend's, and the larger request table
    logits = largest * vocabulary * 4
    taps = sum(sizes) * 3 * hidden * 2  # each graph keeps its output
    planners = len(sizes) * 8 * MIB  # FlashInfer gives each size a wrapper with a workspace
    return kv_indices + logits + taps + planners
