"""Find the head in a traced function: follow the vocabulary axis back from the logits to the arrays that have it.

Those arrays become the parts of a `Traced` head, and the equations on the way become its formula. Slicing the parts
then gives one tile of the logits. All that comes before the parts runs as the function wrote it.
"""

from jlogp._logits.cutting.check import CannotCutError
from jlogp._logits.cutting.logits import Cutter

__all__ = ["CannotCutError", "Cutter"]
