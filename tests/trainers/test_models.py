"""The builders give models that Tunix can run, and in which qwix has changed what they say."""

import models
import numpy as np


def test_qwix_quantises_and_adapts_the_head():
    model, arguments = models.build("llama3", tied=False), models.inputs()
    adapted = models.with_qwix_lora(model, "lm_head", qtype="int8")
    assert adapted.lm_head.w.array.qvalue.dtype == np.int8 and adapted.lm_head.w_lora_b.shape == (2, 96)
    assert np.abs(models.logits(adapted, *arguments) - models.logits(model, *arguments)).max() > 0.1
