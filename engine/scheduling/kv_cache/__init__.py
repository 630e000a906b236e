"""KV cache bookkeeping: pages with prefix caching, sliding windows, and linear-attention states."""
