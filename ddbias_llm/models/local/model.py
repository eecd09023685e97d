"""A causal LM in this process, as a learner's back end."""

from ddbias_llm.data.answers import AnswerSpace
from ddbias_llm.models.backend import Questioner
from ddbias_llm.models.local.encoding import Encoder
from ddbias_llm.models.local.runner import Runner
from ddbias_llm.models.local.weigher import LocalWeigher
from ddbias_llm.models.local.writer import LocalWriter
from ddbias_llm.models.prompts.wording import Wording
from ddbias_llm.models.replying import ReplySettings


class LocalModel(Runner):
    has_states = True

    def questioner(self, wording: Wording, scale: AnswerSpace, replies: ReplySettings) -> Questioner:
        if replies.kind == "text":
            return LocalWriter(self, wording, scale, replies)
        return LocalWeigher(self, Encoder(self.tokenizer, wording, scale, self.window, self.bos_before_chats))
