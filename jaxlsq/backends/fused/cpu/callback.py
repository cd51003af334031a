"""How XLA's code calls a kernel on the CPU."""

from jaxlsq.buffers import EXISTS, on_buffers

__all__ = ["EXISTS", "on_buffers"]
