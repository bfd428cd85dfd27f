"""RoBERTa, XLM-R and CamemBERT: BERT, with positions that begin after the padding token's id."""

from headrace.models.bert import Bert
from headrace.models.family import Family
from headrace.models.heads import Classifier


class Roberta(Bert):
    scope = "roberta"
    classifier = Classifier("classifier.dense", "classifier.out_proj")
    defaults = Bert.defaults | {"vocab_size": 50265, "pad_token_id": 1}

    def first_position(self) -> int:
        return self.fields.count("pad_token_id") + 1


FAMILIES = [Family(model_types=("roberta", "xlm-roberta", "camembert"), network=Roberta, is_encoder=True)]
