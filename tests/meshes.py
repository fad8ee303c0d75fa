"""The shardings that real trainers use, on 8 CPU devices."""

import dataclasses

import jax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P


@dataclasses.dataclass(frozen=True)
class Layout:
    axes: dict
    hidden: P
    kernel: P

    def mesh(self, explicit):
        types = (AxisType.Explicit if explicit else AxisType.Auto,) * len(self.axes)
        return jax.make_mesh(tuple(self.axes.values()), tuple(self.axes), axis_types=types)

    def spec(self, name, head):
        vocab, tokens = self.kernel[1], self.hidden[:2]
        matrix = P(*reversed(self.kernel)) if head == "embedding" else self.kernel
        known = {"hidden": self.hidden, "matrix": matrix, "bias": P(vocab), "logits": P(tokens[0], None, vocab)}
        return known.get(name, P())

    def placer(self, explicit, head, q_head=None):
        def place(name, x):
            spec = self.spec(name[2:], q_head) if name.startswith("q_") else self.spec(name, head)
            return jax.device_put(x, jax.NamedSharding(self.mesh(explicit), spec))

        return lambda params: {name: place(name, x) for name, x in params.items()}


TUNIX = Layout({"fsdp": 2, "tp": 4}, P("fsdp", None, "tp"), P("fsdp", "tp"))
TUNIX_SEQUENCE = Layout({"dp": 2, "sp": 2, "tp": 2}, P("dp", "sp", "tp"), P(("dp", "sp"), "tp"))
TUNIX_TUPLE = Layout({"dp": 2, "fsdp": 2, "tp": 2}, P(("dp", "fsdp"), None, "tp"), P(("dp", "fsdp"), "tp"))
SKYRL = Layout({"fsdp": 2, "ep": 2, "tp": 2}, P("fsdp", None, None), P(None, "tp"))
TWO_VOCAB_AXES = Layout({"fsdp": 2, "x": 2, "y": 2}, P("fsdp", None, None), P(None, ("x", "y")))
ONE_DEVICE = Layout({"fsdp": 1, "tp": 1}, P("fsdp", None, "tp"), P("fsdp", "tp"))
