"""Each network for one input at a time, in float64, straight from a checkpoint's tensors."""

import json
import math

import numpy as np
from safetensors.numpy import load_file
from scipy.special import erf, softmax


class Network:
    def __init__(self, folder):
        self.config = json.loads((folder / "config.json").read_text("utf-8"))
        self.t = {
            key.removeprefix("vit."): value.astype(np.float64)
            for key, value in load_file(folder / "model.safetensors").items()
        }

    def linear(self, name, x):
        return x @ self.t[f"{name}.weight"].T + self.t[f"{name}.bias"]

    def norm(self, name, x):
        spread = np.sqrt(x.var(-1, keepdims=True) + self.config["layer_norm_eps"])
        x = (x - x.mean(-1, keepdims=True)) / spread
        return x * self.t[f"{name}.weight"] + self.t[f"{name}.bias"]

    def attention(self, at, inner, x):
        q, k, v = (
            np.split(self.linear(f"{at}.{inner}.{name}", x), self.config["num_attention_heads"], 1)
            for name in ("query", "key", "value")
        )
        heads = [
            softmax(q @ k.T / math.sqrt(q.shape[1]), axis=1) @ v
            for q, k, v in zip(q, k, v, strict=True)
        ]
        return self.linear(f"{at}.output.dense", np.hstack(heads))

    def mlp(self, up, down, x):
        x = self.linear(up, x)
        if self.config.get("use_swiglu_ffn"):
            gate, value = np.split(x, 2, 1)
            return self.linear(down, gate / (1 + np.exp(-gate)) * value)
        return self.linear(down, x * (1 + erf(x / math.sqrt(2))) / 2)

    def vit(self, image):
        """Every layer's tokens, after the final norm, for a standardised image [S, S, 3]."""
        t, dinov2 = self.t, self.config["model_type"] == "dinov2"
        projection = "embeddings.patch_embeddings.projection"
        grid = convolved(image, t[f"{projection}.weight"], 4, 0) + t[f"{projection}.bias"]
        positions = t["embeddings.position_embeddings"][0]
        rows = cubic(positions[1:].reshape(4, 4, -1), len(grid))
        grid += cubic(rows.swapaxes(0, 1), len(grid)).swapaxes(0, 1)
        x = np.vstack([t["embeddings.cls_token"][0] + positions[0], *grid])
        norms = ("norm1", "norm2") if dinov2 else ("layernorm_before", "layernorm_after")
        mlp = ("mlp.fc1", "mlp.fc2") if dinov2 else ("intermediate.dense", "output.dense")
        mlp = ("mlp.weights_in", "mlp.weights_out") if self.config["use_swiglu_ffn"] else mlp
        outputs = []
        for at in (f"encoder.layer.{i}." for i in range(self.config["num_hidden_layers"])):
            branch = self.attention(f"{at}attention", "attention", self.norm(at + norms[0], x))
            x = x + branch * t.get(f"{at}layer_scale1.lambda1", 1)
            branch = self.mlp(at + mlp[0], at + mlp[1], self.norm(at + norms[1], x))
            x = x + branch * t.get(f"{at}layer_scale2.lambda1", 1)
            outputs.append(self.norm("layernorm", x))
        return outputs

    def bert(self, ids):
        """Every layer's tokens, for one text's ids with no padding."""
        x = self.t["embeddings.word_embeddings.weight"][ids]
        x = x + self.t["embeddings.position_embeddings.weight"][: len(ids)]
        x = x + self.t["embeddings.token_type_embeddings.weight"][0]
        x, outputs = self.norm("embeddings.LayerNorm", x), []
        for at in (f"encoder.layer.{i}." for i in range(self.config["num_hidden_layers"])):
            x = x + self.attention(f"{at}attention", "self", x)
            x = self.norm(f"{at}attention.output.LayerNorm", x)
            x = x + self.mlp(f"{at}intermediate.dense", f"{at}output.dense", x)
            x = self.norm(f"{at}output.LayerNorm", x)
            outputs.append(x)
        return outputs

    def resnet(self, image):
        """Every stage's mean output, for a checkpoint in timm's layout."""
        t = self.t

        def layer(conv, norm, x, stride=1):
            kernel = t[f"{conv}.weight"]
            x = convolved(x, kernel, stride, kernel.shape[-1] // 2) - t[f"{norm}.running_mean"]
            x = x / np.sqrt(t[f"{norm}.running_var"] + 1e-5)
            return x * t[f"{norm}.weight"] + t[f"{norm}.bias"]

        x = windows(relu(layer("conv1", "bn1", image, 2)), 3, 2, 1).max((3, 4))
        means = []
        for stage in (1, 2, 3, 4):
            for at in (f"layer{stage}.{i}" for i in (0, 1) if f"layer{stage}.{i}.bn1.bias" in t):
                stride = 2 if stage > 1 and at.endswith(".0") else 1
                *early, last = (1, stride, 1) if f"{at}.conv3.weight" in t else (stride, 1)
                h = x
                for i, step in enumerate(early, 1):
                    h = relu(layer(f"{at}.conv{i}", f"{at}.bn{i}", h, step))
                h = layer(f"{at}.conv{len(early) + 1}", f"{at}.bn{len(early) + 1}", h, last)
                if f"{at}.downsample.0.weight" in t:
                    x = layer(f"{at}.downsample.0", f"{at}.downsample.1", x, stride)
                x = relu(x + h)
            means.append(x.mean((0, 1)))
        return means


def relu(x):
    return np.maximum(x, 0)


def windows(x, size, stride, padding):
    x = np.pad(x, ((padding,) * 2, (padding,) * 2, (0, 0)))
    return np.lib.stride_tricks.sliding_window_view(x, (size, size), (0, 1))[::stride, ::stride]


def convolved(x, kernel, stride, padding):
    return np.einsum("ijchw,ochw->ijo", windows(x, kernel.shape[-1], stride, padding), kernel)


def cubic(rows, count):
    """Resizes the first axis by cubic Hermite interpolation, which is Keys' kernel at a = -0.75."""
    resized = []
    for index in range(count):
        start, s = divmod((index + 0.5) * len(rows) / count - 0.5, 1)
        a, b, c, d = (rows[min(max(int(start) + i, 0), len(rows) - 1)] for i in (-1, 0, 1, 2))
        values = (2 * s**3 - 3 * s**2 + 1) * b + (3 * s**2 - 2 * s**3) * c
        slopes = (s**3 - 2 * s**2 + s) * (c - a) + (s**3 - s**2) * (d - b)
        resized.append(values + 0.75 * slopes)
    return np.stack(resized)
