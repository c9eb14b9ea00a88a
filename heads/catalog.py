"""The table of heads. A new head is one folder, and one line here."""

from heads.danger.head import DANGER
from heads.probability.head import PROBABILITY

HEADS = {head.kind: head for head in (DANGER, PROBABILITY)}
