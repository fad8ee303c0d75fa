"""Find the output head in a traced function, and cut it off from the rest of the model.

The search walks back from the logits along the vocabulary axis until it reaches the arrays that the head is made of:
hidden states, a matrix, a bias and so on. These become the parts of a `Traced` head, and the equations that the walk
passed become its formula. Running the formula on slices of the parts gives one tile of the logits. Everything before
the parts runs as the function wrote it.

`logits.py` walks from the logits to the matmuls, and `columns.py` from a matmul's matrix to the stored weights.
`views.py` describes the shape that each value on the way has in a tile, and `check.py` refuses a useless cut.
"""

from jlogp._logits.cutting.check import CannotCutError
from jlogp._logits.cutting.logits import Cutter

__all__ = ["CannotCutError", "Cutter"]
