"""What the two commands read in each other's packets, beside a Coordinator and a Site."""

from drf_flower.federation.protocol import Answer, Refusal
from drf_flower.packet import Packet, unpack

# Once one site refuses a transcript, the others have answered it. If only that site approved
# again, they would refuse the next one, and so on for ever. So all are told that the run is over.
RUN_IS_OVER = Packet(b'"Every site must approve again."', [])


def refusal_in(answer: Packet) -> Refusal | None:
    """The refusal in a site's `answer`, if it is one."""
    try:
        refusal: Refusal = unpack(answer, Answer[Refusal]).reply
    except ValueError:
        return None
    return refusal
