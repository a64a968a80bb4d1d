"""One prediction of a model that reads a token for each row, beside the count that it should equal.

prediction.py   the numbers
text.py         those in words
page.py         every target and sharpness for the page, with the weights from matrices.py
"""

from refbn.emulation.counting.explanation.page import build_page
from refbn.emulation.counting.explanation.prediction import Explainer
from refbn.emulation.counting.explanation.text import as_json, parts
from refbn.emulation.counting.tokens import RowTokens
from refbn.emulation.design import Question
from refbn.emulation.explanation import Explanation


def explain(design: RowTokens, question: Question) -> Explanation:
    explainer = Explainer([design], question.graph, question.rows, question.truth)
    ((found,),) = explainer.explain(question.query[None], question.target)
    return Explanation(
        lambda: parts(found, question.rows, question.origin, question.sharpness),
        lambda: as_json(found, question.rows),
        found.distance <= found.bound,
        lambda: build_page(found, question),
    )
