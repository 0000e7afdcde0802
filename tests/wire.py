"""Writing requests and reading replies by hand, as a coordinator of one's own would."""

from typing import Any, Union

from drf_flower.federation.protocol import PROTOCOL, Answer, Ask, Evaluation, Message
from drf_flower.federation.site import read_ask
from drf_flower.methods import METHODS
from drf_flower.packet import pack, unpack


def _subclasses(kind):
    return [each for child in kind.__subclasses__() for each in (child, *_subclasses(child))]


def asking(request, schema=None, run="run", round=1, **terms):
    """The packed request. Unless `method` is given, it goes with the first that has it."""
    owners = (n for n, m in METHODS.items() if type(request) in {**m.answers, **m.private_answers})
    terms.setdefault("method", next(owners, None))
    return pack(Ask(PROTOCOL, run, round, request, schema, **terms))


def ask_in(packet):
    return read_ask(packet, METHODS)


def answer_in(packet):
    kinds = [Evaluation[Any] if kind is Evaluation else kind for kind in _subclasses(Message)]
    return unpack(packet, Answer[Union[*kinds]])


def reply(site, request, schema=None, **terms):
    return answer_in(site.reply(asking(request, schema, **terms))).reply
