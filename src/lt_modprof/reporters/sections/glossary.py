"""One line on each operator name that people cannot find in their own code."""

_EXPLANATIONS = {
    "aten::_local_scalar_dense": "reads one value out of a tensor: .item(), float(t), or `if t:`",
    "aten::item": "reads one value out of a tensor; on a GPU it waits for all queued work",
    "aten::is_nonzero": "a tensor used as a condition: `if t:`",
    "aten::nonzero": "finds true elements, as boolean indexing does; on a GPU it waits for the count",
    "aten::addmm": "matrix product plus bias, as in nn.Linear",
    "aten::mm": "matrix product",
    "aten::bmm": "batched matrix product, as in attention",
    "aten::baddbmm": "batched matrix product plus a term, such as an attention mask",
    "aten::copy_": "copies data: between devices, between dtypes, or to make it contiguous",
    "aten::to": "moves or casts a tensor: .to(), .cuda(), .float(), or autocast",
    "aten::_to_copy": "the copy that .to(), .cuda(), .float() or autocast makes",
    "aten::clone": "copies a tensor, often for .contiguous() or .reshape()",
    "aten::fill_": "sets every element, as in zeros() or zero_grad()",
    "aten::bernoulli_": "draws dropout's random mask",
    "aten::threshold_backward": "the gradient of ReLU",
    "aten::embedding_dense_backward": "the gradient of nn.Embedding, written into a full-size table",
    "aten::index_put_": "assignment through an index: t[index] = value",
    "aten::as_strided": "makes a view; moves no data",
    "torch::autograd::AccumulateGrad": "adds a finished gradient into a parameter's .grad",
    "torch::autograd::CopySlices": "the gradient of an in-place change to a view or slice",
    "torch::autograd::GraphRoot": "the start of a backward pass",
    "CheckpointFunctionBackward": "runs a checkpointed segment again, and then its backward",
    "CompiledFunction": "the host's own work around a torch.compile region's forward",
    "CompiledFunctionBackward": "the host's own work around a torch.compile region's backward",
    "TorchDynamo Cache Lookup": "torch.compile checks that its compiled code still applies",
    "AddmmBackward0": "the gradients of nn.Linear: two matrix products",
    "MmBackward0": "the gradients of a matrix product, such as `a @ b` or a Linear without bias",
    "BmmBackward0": "the gradients of a batched matrix product",
    "TBackward0": "the gradient of the weight's transpose in nn.Linear",
    "ToCopyBackward0": "casts or moves a gradient back, after .to() or autocast",
    "record_param_comms": "a torch.distributed collective",
    "cudaLaunchKernel": "the host's cost of queueing one kernel",
    "cudaStreamSynchronize": "the host waits for the GPU",
    "cudaMemcpyAsync": "queues a copy; with unpinned memory it also waits for it",
}


def explain(operator: str) -> str | None:
    if operator in _EXPLANATIONS:
        return _EXPLANATIONS[operator]
    if operator.startswith("aten::_foreach_"):
        return "one operation over many tensors at once, as optimizers do"
    if operator.startswith(("triton_", "cpp_fused")):
        return "a kernel that torch.compile generated; its name lists the fused operators"
    return None
