"""What a loaded result must hold. The bounds keep out infinity, NaN and division by zero."""

from typing import Annotated

import msgspec

Count = Annotated[int, msgspec.Meta(gt=0, lt=2**62)]
CountOrZero = Annotated[int, msgspec.Meta(ge=0, lt=2**62)]
Bytes = CountOrZero
Time = Annotated[float, msgspec.Meta(ge=1e-3, lt=1e12)]
TimeOrZero = Annotated[float, msgspec.Meta(ge=0, lt=1e12)]
Finite = Annotated[float, msgspec.Meta(gt=-1e12, lt=1e12)]
