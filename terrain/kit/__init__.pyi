from .checking import check as check
from .outcomes import Outcome as Outcome
from .outcomes import Report as Report
from .specimens import headers as headers
