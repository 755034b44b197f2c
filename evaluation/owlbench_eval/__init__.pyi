from .evaluation import evaluate as evaluate
from .report import Report as Report
from .scoring import score as score
from .tuning import tune as tune
