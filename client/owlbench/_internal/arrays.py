"""Array type aliases."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Indices = NDArray[np.int32]
Counts = NDArray[np.int64]
Mask = NDArray[np.bool_]
Embeddings = NDArray[np.float32]  # (T, D) unit vectors
