from tests.data.conftest import cache as cache
from tests.data.conftest import prose as prose
from tests.data.conftest import tokenizer as tokenizer
from tests.data.conftest import write as write
