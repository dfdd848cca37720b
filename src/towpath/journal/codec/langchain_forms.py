"""Forms for the subclasses of str and dict that LangChain's messages and runnables give."""

from langchain_core.messages.base import TextAccessor
from langchain_core.runnables.utils import AddableDict

from towpath.journal.codec.form import Form

FORMS: dict[type, Form] = {
    TextAccessor: Form("langchain_core.text", lambda text: (str.__str__(text),), TextAccessor),
    AddableDict: Form("langchain_core.dict", lambda it: (dict(it),), AddableDict, opaque=True),
}
