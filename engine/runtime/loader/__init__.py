"""From a checkpoint's stored tensors into the plan's buffers."""
