from .async_client import AsyncClient as AsyncClient
from .client import Client as Client
from .detections import Detections as Detections
from .drawing import draw as draw
from .encoder import Encoder as Encoder
from .encoder import EncoderInfo as EncoderInfo
from .errors import AuthError as AuthError
from .errors import DeadlineError as DeadlineError
from .errors import InvalidImageError as InvalidImageError
from .errors import InvalidInputError as InvalidInputError
from .errors import OverloadedError as OverloadedError
from .errors import OwlbenchError as OwlbenchError
from .errors import ServerError as ServerError
from .errors import UnavailableError as UnavailableError
from .options import DecodeOptions as DecodeOptions
from .regions import Regions as Regions
from .vocabulary import Example as Example
from .vocabulary import Vocabulary as Vocabulary

__version__: str
