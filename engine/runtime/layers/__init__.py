"""Each kind of layer, as calls to a backend. Its activations are declared in `models/spec.py`."""
