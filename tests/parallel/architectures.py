"""Tiny models of public libraries, with random weights and their default dropout.

Each function returns a function that makes the model, and one that computes a loss with it.
"""

import torch
import torch.nn.functional as F
from torch import nn

from tests.parallel.support import Net

ROWS = 6
TEXT = {"vocab_size": 40, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
SEQ2SEQ = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
SEQ2SEQ |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2}


def tokens(length=7):
    return torch.randint(3, 40, (ROWS, length))


def padded():
    """Tokens, their mask, and labels that leave the padding out."""
    ids, mask = tokens(), torch.arange(7) < torch.tensor([7, 7, 6, 4, 3, 2])[:, None]
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.where(mask, -100)}


def images(size=32):
    return torch.randn(ROWS, 3, size, size)


def from_transformers(name, **settings):
    import transformers

    kind = getattr(transformers, name)
    return lambda: kind(kind.config_class(**settings))


def t5():
    sizes = {"vocab_size": 40, "d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2}
    make = from_transformers("T5ForConditionalGeneration", **sizes, decoder_start_token_id=0)
    return make, lambda model: model(**padded()).loss


def whisper():
    ids = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 1)
    sizes = {"vocab_size": 40, "num_mel_bins": 8, "max_source_positions": 10}
    make = from_transformers("WhisperForConditionalGeneration", **SEQ2SEQ, **sizes, **ids)
    return make, lambda model: model(torch.randn(ROWS, 8, 20), labels=tokens()).loss


def wav2vec2():
    """It masks stretches of time by assigning to them through a mask, and drops whole layers."""
    sizes = {"conv_dim": (8, 8), "conv_stride": (4, 2), "conv_kernel": (8, 3), "num_conv_pos_embedding_groups": 2}
    make = from_transformers("Wav2Vec2ForSequenceClassification", **TEXT, **sizes, num_conv_pos_embeddings=4)

    def loss_of(model):
        import numpy

        numpy.random.seed(0)
        return model(torch.randn(ROWS, 400), labels=torch.arange(ROWS) % 2).loss

    return make, loss_of


def clip():
    text = TEXT | {"bos_token_id": 1, "eos_token_id": 2}
    make = from_transformers("CLIPModel", text_config=text, vision_config=TEXT | {"image_size": 32, "patch_size": 8})
    return make, lambda model: model(tokens(), images(), return_loss=True).loss


def mamba():
    make = from_transformers("MambaForCausalLM", vocab_size=40, hidden_size=16, state_size=4, num_hidden_layers=2)
    return make, lambda model: model(**padded()).loss


def _experts(implementation):
    sizes = {"num_key_value_heads": 2, "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    make = from_transformers("Qwen3MoeForCausalLM", **TEXT, **sizes, **implementation)
    return make, lambda model: model(**padded(), output_router_logits=True, use_cache=False).loss


def grouped_experts():
    return _experts({})


def experts_in_a_loop():
    return _experts({"experts_implementation": "eager"})


def llava():
    """It puts each picture's features in the place of some tokens, with `masked_scatter`."""
    vision = TEXT | {"model_type": "clip_vision_model", "image_size": 16, "patch_size": 8}
    settings = {"text_config": TEXT | {"model_type": "llama"}, "vision_config": vision, "image_token_id": 1}

    def loss_of(model):
        ids = F.pad(tokens(), (4, 0), value=1)
        return model(input_ids=ids, pixel_values=images(16), labels=ids).loss

    return from_transformers("LlavaForConditionalGeneration", **settings), loss_of


def detr():
    backbone = {"model_type": "resnet", "embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}
    make = from_transformers("DetrForObjectDetection", **SEQ2SEQ, backbone_config=backbone, num_queries=5, num_labels=3)

    def loss_of(model):
        boxes = [torch.rand(1 + at % 3, 4) / 4 + 0.25 for at in range(ROWS)]
        labels = [{"class_labels": torch.arange(len(each)), "boxes": each} for each in boxes]
        return model(images(), labels=labels).loss

    return make, loss_of


def diffusion_unet():
    import diffusers

    blocks = {"down_block_types": ["DownBlock2D", "AttnDownBlock2D"], "up_block_types": ["AttnUpBlock2D", "UpBlock2D"]}

    def loss_of(model):
        noise, times = images(8), torch.randint(1000, (ROWS,))
        return F.mse_loss(model(diffusers.DDPMScheduler().add_noise(images(8), noise, times), times).sample, noise)

    return lambda: diffusers.UNet2DModel(8, block_out_channels=[8, 16], norm_num_groups=4, **blocks), loss_of


def autoencoder():
    """The script calls `encode` and `decode`, and never the model itself."""
    import diffusers

    def loss_of(model):
        latents = model.encode(pictures := images(8)).latent_dist
        return F.mse_loss(model.decode(latents.sample()).sample, pictures) + latents.kl().mean() / 100

    return lambda: diffusers.AutoencoderKL(block_out_channels=[8], norm_num_groups=4), loss_of


def _graph(nodes=50):
    return torch.randn(nodes, 6), torch.randint(nodes, (2, 5 * nodes))


def one_large_graph():
    """Only some nodes have labels."""
    from torch_geometric.nn import GAT

    def loss_of(model):
        known = torch.rand(50) < 0.3
        return F.cross_entropy(model(*_graph())[known], torch.randint(3, (50,))[known])

    return lambda: GAT(6, 16, 2, 3, heads=2, v2=True, dropout=0.5), loss_of


def batch_of_graphs():
    from torch_geometric import nn as layers
    from torch_geometric.data import Batch, Data

    def forward(self, graphs):
        nodes = self.sage(graphs.x, graphs.edge_index).relu()
        nodes = self.gin(self.edges(nodes, graphs.edge_index), graphs.edge_index)
        return self.head(layers.global_max_pool(nodes, graphs.batch) + layers.global_mean_pool(nodes, graphs.batch))

    def make():
        edges, gin = layers.EdgeConv(layers.MLP([32, 32, 16])), layers.GINConv(layers.MLP([16, 32, 16]))
        return Net(forward, sage=layers.SAGEConv(6, 16), edges=edges, gin=gin, head=nn.Linear(16, 1))

    return (
        make,
        lambda model: model(Batch.from_data_list([Data(*_graph(4 + at)) for at in range(ROWS)])).square().mean(),
    )


def _classifies(model):
    return F.cross_entropy(model(images()), torch.arange(ROWS) % 3)


def swin():
    import timm

    sizes = {"img_size": 32, "embed_dim": 8, "depths": (2, 2), "num_heads": (2, 2), "window_size": 4}
    return lambda: timm.models.SwinTransformer(**sizes, num_classes=3), _classifies


def mobilenet():
    import timm

    return lambda: timm.create_model("mobilenetv3_small_050", num_classes=3, drop_path_rate=0.2), _classifies


def convnext():
    from torchvision.models import convnext

    stages = [convnext.CNBlockConfig(8, 16, 1), convnext.CNBlockConfig(16, None, 2)]
    return lambda: convnext.ConvNeXt(stages, stochastic_depth_prob=0.2, num_classes=3), _classifies


def retinanet():
    """It takes a list of pictures of different sizes, and computes a loss for each."""
    from torchvision.models.detection import RetinaNet, anchor_utils

    def make():
        backbone = nn.Sequential(nn.Conv2d(3, 16, 3, 2), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 3, 2))
        backbone.out_channels, anchors = 16, anchor_utils.AnchorGenerator([(8, 16)], [(1.0,)])
        return RetinaNet(backbone, 3, min_size=32, max_size=48, anchor_generator=anchors)

    def loss_of(model):
        targets = [{"boxes": torch.tensor([[2.0, 3, 14, 12 + at]]), "labels": torch.tensor([1])} for at in range(ROWS)]
        return sum(model([torch.rand(3, 32, 30 + at) for at in range(ROWS)], targets).values())

    return make, loss_of
