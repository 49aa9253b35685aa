"""Records a PyTorch training run for `parity`.

`attach` does it to a script that knows nothing of it, and `recorder` for one that makes the calls
itself. Both need only torch. Nothing is imported here, since `attach` starts before torch does.
"""
