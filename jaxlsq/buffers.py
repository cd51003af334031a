"""How XLA's code on the CPU calls Python on its own buffers. It is experimental, so it may go."""

from typing import Any

try:
    from jax.experimental.buffer_callback import buffer_callback

    on_buffers: Any = buffer_callback
except ImportError:
    on_buffers = None

EXISTS = on_buffers is not None
