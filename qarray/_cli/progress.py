from .._text import Progress as Progress
