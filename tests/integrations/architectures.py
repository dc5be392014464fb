"""Tiny Hugging Face models with matching samples, by name."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import peft
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

from tests.integrations.trainer_runs import TINY_CONFIG, VOCABULARY_SIZE

SAMPLE_COUNT, LENGTH, CLASS_COUNT = 10, 6, 3
ENCODER_DECODER = {
    "decoder_layers": 1,
    "decoder_attention_heads": 2,
    "encoder_ffn_dim": 8,
    "decoder_ffn_dim": 8,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "decoder_start_token_id": 2,
}
DECODER = {"num_key_value_heads": 2, "head_dim": 8, "bos_token_id": 1, "eos_token_id": 2}
EXPERTS = DECODER | {"num_local_experts": 2, "output_router_logits": True}
CLASSES = {"num_labels": CLASS_COUNT}


class Architecture(NamedTuple):
    build_model: Callable
    draw_inputs: Callable
    draw_labels: Callable  # from the inputs
    has_auxiliary_loss: bool = False

    def make_model(self):
        torch.manual_seed(0)
        return self.build_model()

    def make_samples(self):
        torch.manual_seed(1)
        inputs = [self.draw_inputs() for _ in range(SAMPLE_COUNT)]
        return [sample | self.draw_labels(sample) for sample in inputs]


def configure(model_class, **options):
    options = TINY_CONFIG | {"initializer_range": 0.3} | options
    return lambda: model_class(model_class.config_class(**options))


def add_adapter(build_model, config):
    return lambda: peft.get_peft_model(build_model(), config)


def draw_tokens(*shape):
    return {"input_ids": torch.randint(3, VOCABULARY_SIZE, (*shape, LENGTH))}


def draw_image():
    return {"pixel_values": torch.randn(3, 8, 8)}


def draw_class(_):
    return {"labels": int(torch.randint(CLASS_COUNT, ()))}


def draw_token_labels(_, class_count=VOCABULARY_SIZE):
    labels = torch.randint(1, class_count, (LENGTH,))
    return {"labels": labels.index_fill(0, torch.randint(LENGTH, (2,)), -100)}


def draw_real(_):
    return {"labels": float(torch.randn(()))}


def draw_binary(_, label_count):
    return {"labels": torch.randint(2, (label_count,)).float()}


def draw_span(_):
    start, end = torch.randint(LENGTH, (2,)).tolist()
    return {"start_positions": start, "end_positions": end}


def draw_label_map(_):
    labels = torch.randint(CLASS_COUNT + 1, (8, 8))
    return {"labels": labels.where(labels < CLASS_COUNT, 255)}


class ClassWeightedBert(hf.BertForSequenceClassification):
    def forward(self, input_ids, labels):
        logits = super().forward(input_ids).logits
        return {
            "loss": F.cross_entropy(logits, labels, torch.tensor([1.0, 9, 3])),
            "logits": logits,
        }


class PlainModule(nn.Module):
    """Has no config, and returns a tuple."""

    def __init__(self, output_count, loss_function):
        super().__init__()
        self.embedding, self.loss_function = nn.EmbeddingBag(VOCABULARY_SIZE, 8), loss_function
        self.head = nn.Linear(8, output_count)

    def forward(self, input_ids, labels):
        logits = self.head(self.embedding(input_ids))
        return self.loss_function(logits, labels), logits


def on_tokens(build_model, draw_labels=draw_token_labels, **options):
    return Architecture(build_model, draw_tokens, draw_labels, **options)


BERT_CLASSIFIER = configure(hf.BertForSequenceClassification, **CLASSES)
LLAMA = configure(hf.LlamaForCausalLM, **DECODER)
ARCHITECTURES = {
    "bert_classification": on_tokens(BERT_CLASSIFIER, draw_class),
    "bert_regression": on_tokens(
        configure(hf.BertForSequenceClassification, num_labels=1), draw_real
    ),
    "bert_multi_label": on_tokens(BERT_CLASSIFIER, partial(draw_binary, label_count=CLASS_COUNT)),
    "bert_class_weights": on_tokens(configure(ClassWeightedBert, **CLASSES), draw_class),
    "bert_masked_lm": on_tokens(configure(hf.BertForMaskedLM)),
    "bert_token_classification": on_tokens(
        configure(hf.BertForTokenClassification, **CLASSES),
        partial(draw_token_labels, class_count=CLASS_COUNT),
    ),
    "bert_question_answering": on_tokens(configure(hf.BertForQuestionAnswering), draw_span),
    "bert_multiple_choice": Architecture(
        configure(hf.BertForMultipleChoice), partial(draw_tokens, CLASS_COUNT), draw_class
    ),
    "bert_lora": on_tokens(
        add_adapter(BERT_CLASSIFIER, peft.LoraConfig(task_type="SEQ_CLS")), draw_class
    ),
    "gpt2": on_tokens(configure(hf.GPT2LMHeadModel, bos_token_id=1, eos_token_id=2)),
    "llama": on_tokens(LLAMA),
    "llama_classification": on_tokens(
        configure(hf.LlamaForSequenceClassification, **DECODER, **CLASSES), draw_class
    ),
    "llama_lora": on_tokens(add_adapter(LLAMA, peft.LoraConfig(task_type="CAUSAL_LM"))),
    "llama_prompt_tuning": on_tokens(
        add_adapter(LLAMA, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))
    ),
    "gemma2": on_tokens(configure(hf.Gemma2ForCausalLM, final_logit_softcapping=2.0, **DECODER)),
    "mixtral": on_tokens(configure(hf.MixtralForCausalLM, **EXPERTS), has_auxiliary_loss=True),
    "jetmoe": on_tokens(
        configure(hf.JetMoeForCausalLM, num_attention_heads=4, **EXPERTS), has_auxiliary_loss=True
    ),
    "bart": on_tokens(configure(hf.BartForConditionalGeneration, **ENCODER_DECODER)),
    "bart_decoder": on_tokens(configure(hf.BartForCausalLM, **ENCODER_DECODER)),
    "m2m100": on_tokens(configure(hf.M2M100ForConditionalGeneration, **ENCODER_DECODER)),
    "t5": on_tokens(configure(hf.T5ForConditionalGeneration, d_ff=8, decoder_start_token_id=0)),
    "whisper": Architecture(
        configure(
            hf.WhisperForConditionalGeneration,
            num_mel_bins=4,
            max_source_positions=4,
            **ENCODER_DECODER,
        ),
        lambda: {"input_features": torch.randn(4, 8)},
        draw_token_labels,
    ),
    "wav2vec2_ctc": Architecture(
        configure(
            hf.Wav2Vec2ForCTC,
            conv_dim=[4],
            conv_stride=[2],
            conv_kernel=[2],
            num_conv_pos_embeddings=2,
            mask_time_prob=0.0,
            layerdrop=0.0,
            ctc_loss_reduction="mean",
        ),
        lambda: {"input_values": torch.randn(40)},
        draw_token_labels,
    ),
    "vit": Architecture(
        configure(hf.ViTForImageClassification, image_size=8, patch_size=4, **CLASSES),
        draw_image,
        draw_class,
    ),
    "segformer": Architecture(
        configure(
            hf.SegformerForSemanticSegmentation,
            num_encoder_blocks=1,
            depths=[1],
            hidden_sizes=[8],
            patch_sizes=[3],
            strides=[1],
            sr_ratios=[1],
            num_attention_heads=[2],
            decoder_hidden_size=8,
            **CLASSES,
        ),
        draw_image,
        draw_label_map,
    ),
    "plain_sigmoid": on_tokens(
        partial(PlainModule, 1, F.binary_cross_entropy_with_logits),
        partial(draw_binary, label_count=1),
    ),
    "plain_regression": on_tokens(
        partial(PlainModule, 2, F.mse_loss), partial(draw_binary, label_count=2)
    ),
}
