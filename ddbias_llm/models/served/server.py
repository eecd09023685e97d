"""A server as a learner's back end."""

from ddbias_llm.data.answers import AnswerSpace
from ddbias_llm.models.backend import ROUNDING, Questioner
from ddbias_llm.models.prompts.wording import Wording
from ddbias_llm.models.replying import ReplySettings
from ddbias_llm.models.served.connection import Connection
from ddbias_llm.models.served.model import ServedModel
from ddbias_llm.models.served.questioners import QUESTIONERS


class Server(Connection):
    rounding = ROUNDING["half"]
    precision = None

    def __init__(
        self, served: ServedModel, reply: str, seeks_probabilities: bool = True, knows_router: bool = True
    ) -> None:
        super().__init__(served, QUESTIONERS[reply].weighs, seeks_probabilities, knows_router)

    def questioner(self, wording: Wording, scale: AnswerSpace, replies: ReplySettings) -> Questioner:
        return QUESTIONERS[replies.kind](self, wording, scale, replies)
