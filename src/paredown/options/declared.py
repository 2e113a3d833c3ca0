"""Every command's options, once: these classes yield both the flags and the keyword arguments."""

from collections.abc import Iterable
from dataclasses import MISSING, dataclass, field, fields
from typing import Annotated, Any, Literal

from tyro.conf import UseAppendAction, arg

Sources = Annotated[list[str], UseAppendAction, arg(metavar="PATH|NAME")]
Pairs = Annotated[list[str], UseAppendAction, arg(metavar="KEY=VALUE")]
Sizes = Annotated[list[str], UseAppendAction, arg(metavar="SIZE")]
Count = Annotated[int | str | None, arg(metavar="COUNT")]
Number = Annotated[int | None, arg(metavar="INT")]
Share = Annotated[float | str | None, arg(metavar="SHARE")]
Folder = Annotated[str | None, arg(metavar="DIR")]
Real = Annotated[float | None, arg(metavar="FLOAT")]
Temperature = Annotated[float | None, arg(metavar="T")]  # of sampling, which may be 0
Switch = Literal["auto", "on", "off"]
Quantization = Literal["int8", "nf4", "w4a16"]
Format = Literal["gguf", "onnx", "pt2"]
GgufType = Literal["auto", "f32", "f16", "bf16", "q8_0", "q6_k", "q5_k_m", "q5_0", "q4_k_m", "q4_0", "q3_k_m", "q2_k"]
GUIDANCE = 5.0  # as Janus's authors have it
GENERATOR_WEIGHTS = "one_hot_weight", "activation_weight", "balance_weight", "statistics_weight", "disagreement_weight"
GENERATOR_OPTIONS = (*GENERATOR_WEIGHTS, "generator_rate", "latent_size")
# What applies to one kind of model alone.
TEXT_OPTIONS = ("own_tokens", "own_share", "prompts", "on_policy", "easiest", "long_len", "cache", "vocab_size")
IMAGE_OPTIONS = (
    *("images", "classes", "class_prompt", "multi_scale"),
    *("eval_samples", "max_samples", "batch_size", "no_augment"),
)
TALK_OPTIONS = (
    "caption_prompt",
    "image_splitting",
    "show_data",
    "questions",
    "answers",
    "train_vision",
    "vision_weight",
)
LANGUAGE_OPTIONS = ("windows", "tasks", "shots", "replies", "reply_tokens", "languages", "needle", "soak")
DRAW_OPTIONS = ("draw_share", "guidance", "feature_model")


@dataclass(frozen=True, kw_only=True)
class Options:
    """Made through `build`, which checks each value and brings it into its plain form."""


@dataclass(frozen=True, kw_only=True)
class RunOptions(Options):
    device: Annotated[str | None, arg(metavar="DEVICE")] = None
    """cpu, cuda, cuda:1 or mps. None: the GPU if there is one."""
    dtype: Literal["bfloat16", "float32"] | None = None
    """Precision of matrix products. None: bfloat16 where the hardware has it."""
    seed: int = 0
    """Seed of every random choice."""


@dataclass(frozen=True, kw_only=True)
class OutputOptions(RunOptions):
    output: Annotated[str | None, arg(aliases=["-o"], metavar="DIR")] = None
    """The folder to write."""
    overwrite: bool = False
    """Replace the output folder, if paredown wrote it."""
    quiet: bool = False
    """Show no plan and no progress."""


@dataclass(frozen=True, kw_only=True)
class ServingOptions(OutputOptions):
    gguf_type: GgufType = "auto"
    """How a GGUF file stores its weights. auto: in 16 bits."""
    push_to_hub: Annotated[str | None, arg(metavar="OWNER/NAME")] = None
    """Upload the finished folder, but for the report and its record, to this private repository."""
    public: bool = False
    """Let that repository be public."""


@dataclass(frozen=True, kw_only=True)
class ExportOptions(ServingOptions):
    to: Format | None = None
    """gguf for llama.cpp and Ollama, onnx for ONNX Runtime, or pt2 for torch.export. -o may also name such a file."""


@dataclass(frozen=True, kw_only=True)
class DataOptions(OutputOptions):
    data: Sources = field(default_factory=list)
    """A file, a folder or a hub data set (owner/name[:config[:split]]). Without it, the model writes its own."""
    column: Annotated[str | None, arg(metavar="NAME")] = None
    """The column that holds the text, chat or image, where that is not clear."""
    images: Folder = None
    """The folder in which the data's image paths start. None: that of the data file."""
    classes: Annotated[str | None, arg(metavar="FILE")] = None
    """The names of the classes, in the order of their numbers: a JSON list, or a text file with one a line."""
    class_prompt: Annotated[str, arg(metavar="TEXT")] = "a photo of a {}."
    """The text that stands for a class in zero-shot classification."""
    seq_len: Number = None
    """Tokens in a sample. None: 512, or the model's context if that is shorter."""
    eval_tokens: Count = None
    """Tokens measured from each held-out source."""
    eval_samples: Number = None
    """The same in images (None: 1000 on a CPU, 5000 on a GPU, a tenth for chats) or in questions (None: all)."""
    multi_scale: bool = False
    """Also score segmentation at six scales, mirrored too."""
    caption_prompt: Annotated[str, arg(metavar="TEXT")] = "Write a short caption."
    """For a chat model that sees: the question to which a caption is the answer."""
    image_splitting: Switch = "auto"
    """Let SmolVLM cut each image into tiles. auto: as its processor says, but off on a CPU, unless it is quantized."""
    draw_share: Share = None
    """For Janus: the share of samples in which it draws. 0 keeps seeing alone, and 100% drawing. None: half."""
    guidance: float = GUIDANCE
    """For Janus: how strongly a drawing is pulled towards its prompt. 1 is no guidance."""
    feature_model: Annotated[str | None, arg(metavar="MODEL")] = None
    """For Janus: the CLIP or SigLIP that scores drawings, or none. None: google/siglip-base-patch16-224."""
    show_data: bool = False
    """Show held-out images and prompts in the report, in place of built-in ones."""
    windows: Literal["apart", "rolling"] = "apart"
    """How held-out text is cut. rolling is lm-eval's way, in which every token is predicted."""
    tasks: Sources = field(default_factory=list)
    """A file of multiple-choice questions, or tasks that lm-eval runs: arc_easy,piqa."""
    shots: Number = None
    """Worked examples before each question of lm-eval's. None: as its task says."""
    replies: Number = None
    """Chats of each held-out source to answer, for accuracy, BLEU and ROUGE. None: 16 on a CPU, 256 on a GPU."""
    reply_tokens: Number = None
    """The most tokens of an answer. None: 96, or 256 in eval where the references are long."""
    speed: Switch = "auto"
    """Measure speed, load time and memory. auto: unless --effort is fast."""
    languages: Switch = "auto"
    """Ask built-in questions in six languages. auto: if a report is written, and time is not short."""
    needle: Annotated[str, arg(metavar="LENGTHS|auto|off")] = "auto"
    """Hide a number in texts of these many tokens, and ask for it: 1k,4k,32k. auto: as --languages, but short."""
    soak: Annotated[str | float | None, arg(metavar="TIME")] = None
    """Let each model write for this long, and report memory growth, slowdown and failures: 10m."""

    @property
    def sources(self) -> list[str]:
        listed = [source for name in ("data", "eval_data", "prompts", "tasks") for source in getattr(self, name, ())]
        return listed + [path for path in (self.images, self.classes, getattr(self, "questions", None)) if path]

    @property
    def inputs(self) -> list[str]:
        """All that the options name to be read."""
        return [*self.sources, *filter(None, [self.feature_model])]


@dataclass(frozen=True, kw_only=True)
class JobOptions(DataOptions, ServingOptions):
    export: Format | None = None
    """Also export the result, as it is before any quantization, to a folder of that name in DIR."""
    eval_data: Sources = field(default_factory=list)
    """Held-out data for the report. Without it, a part of the data is set aside before any use."""
    own_tokens: Count = None
    """Tokens that the model writes itself to mix with the data; 0 uses the data alone."""
    max_memory: Annotated[str | None, arg(metavar="BYTES")] = None
    """Plan for this much of the device's memory: 16GB. None: all that it has."""
    batch_size: Number = None
    """Samples in one step, for a model of images. None: by the task and the device."""
    max_samples: Number = None
    """Learn from only this many samples of the images. None: all, or as many as there is time to write about."""
    no_augment: bool = False
    """Learn from whole images only, and not from random crops of them."""
    questions: Annotated[str | None, arg(metavar="FILE")] = None
    """What a chat model is asked about images that come without questions, one a line. None: built-in ones."""
    answers: Literal["data", "teacher"] = "data"
    """teacher: a chat model that sees learns only from the original's answers, never from the data's."""

    @property
    def quantization(self) -> str | None:
        return getattr(self, "to", None) or getattr(self, "quantize", None)

    @property
    def alignment(self) -> int:
        """What its formats want all widths to be multiples of."""
        blocks = (256 if "_k" in self.gguf_type else 32) * (self.export == "gguf" and self.gguf_type[0] == "q")
        return getattr(self, "align", None) or max(blocks, {"w4a16": 128, "nf4": 64}.get(self.quantization or "", 1))

    @property
    def compensates(self) -> bool:
        """Single weights are rounded or zeroed, and the others make up for that."""
        rounds = self.quantization == "w4a16" or getattr(self, "sparsity", None)
        return bool(rounds) and not getattr(self, "no_repair", False)

    @property
    def asks_to_write(self) -> bool:
        return any(getattr(self, name, None) for name in ("own_tokens", "own_share", "prompts"))

    @property
    def data_alone(self) -> bool:
        return 0 in (self.own_tokens, getattr(self, "own_share", None))


@dataclass(frozen=True, kw_only=True)
class QuantizeOptions(JobOptions):
    to: Quantization | None = None
    """int8 (torchao), nf4 (bitsandbytes), or w4a16 (compressed-tensors, which vLLM reads)."""
    calibration_tokens: Count = None
    """Tokens on which w4a16 makes up for its rounding. None: by the model and the device."""
    no_repair: bool = False
    """For w4a16: only round to the nearest value. For comparison."""


@dataclass(frozen=True, kw_only=True)
class ShapeOptions(Options):
    keep: Annotated[str | float | None, arg(metavar="SIZE")] = None
    """What remains of all parameters, embeddings included: 75%, 0.75, 100M, 4.5B or 8GB."""
    num_hidden_layers: Number = None
    """Keep exactly this many layers."""
    intermediate_size: Number = None
    """Keep exactly this many neurons in each MLP."""
    hidden_size: Number = None
    """Keep exactly this width of the residual stream."""
    num_attention_heads: Number = None
    """Keep exactly this many query heads in each layer."""
    num_key_value_heads: Number = None
    """Keep exactly this many key-value heads in each layer."""
    vocab_size: Annotated[int | str | None, arg(metavar="COUNT|auto")] = None
    """Trim the vocabulary to this many tokens, or with auto to those that --data needs. None: it stays whole."""
    keep_layers: Annotated[str | None, arg(metavar="LIST")] = None
    """Keep exactly these layers, counted from 0: 0-4,19-23."""
    tower: Pairs = field(default_factory=list)
    """A size for one of several towers: vision.keep=50% (of its blocks), text.num_hidden_layers=6."""
    for_: Annotated[Literal["all", "transformers"], arg(name="for")] = "all"
    """all: the shape also loads in vLLM and llama.cpp, where the original does. transformers lifts those limits."""
    uneven: bool = False
    """Give each layer its own number of neurons and heads. Only paredown.load can load the result."""

    @property
    def asks_for_shape(self) -> bool:
        return bool(set(given(self, [option.name for option in fields(ShapeOptions)])) - {"for_", "uneven"})


@dataclass(frozen=True, kw_only=True)
class InspectOptions(ShapeOptions):
    context: Count = None
    """Tokens of context, for the FLOPs and the KV cache. None: 4096, or the model's context if that is shorter."""


@dataclass(frozen=True, kw_only=True)
class PruneOptions(JobOptions, ShapeOptions):
    effort: Literal["normal", "fast"] = "normal"
    """fast takes a tenth of the time: few tokens, no trials of shapes and no gradient steps."""
    calibration_tokens: Count = None
    """Tokens from which shapes are chosen and weights repaired. None: by --effort."""
    trials: Switch = "auto"
    """Try the best few shapes on some tokens. auto: with 20 tokens for each neuron, and no time limit under 5m."""
    prefer: Literal["quality", "speed"] = "quality"
    """speed: the shape that decodes fastest on this device, of those with at most twice the least damage."""
    method: Literal["obs", "upop", "magnitude", "gradient", "activation"] = "obs"
    """obs removes what leaves the least error after repair. upop trains masks on labelled images, and is --uneven."""
    shrink: Literal["cosine", "linear", "one-shot", "iterative"] = "cosine"
    """For upop: the schedule on which masks reach zero; or learn them, and cut once or in four rounds."""
    allocation: Literal["unified", "equal", "grid"] = "unified"
    """For upop: rank all masks together, cut each by the same ratio, or search with several ratios."""
    ratio: Pairs = field(default_factory=list)
    """For upop: what remains of a component: attention=70%, vision.mlp=40%. The others meet --keep."""
    search_steps: Number = None
    """For upop: steps of the search. None: 200 on a CPU and 2000 on a GPU, or half of a time limit."""
    search_rate: Real = None
    """For upop: peak learning rate of the search. None: in proportion to the size of the weights."""
    sweep: Sizes = field(default_factory=list)
    """Also prune to these sizes, only to plot quality against size in the report: 80%,60%,40%."""
    no_repair: bool = False
    """Only cut, and refit nothing. For comparison."""
    sparsity: Annotated[str | float | None, arg(metavar="SHARE|N:M")] = None
    """Also zero this share of the blocks' single weights, or N of every M in a row: 50%, 2:4. That saves no bytes."""
    quantize: Quantization | None = None
    """Quantize the result at the end. The shape is chosen to suit that."""

    align: Number = None
    """Keep widths at multiples of this, as far as the original's are. None: what --quantize and --export want."""

    @property
    def repair(self) -> bool:
        return not self.no_repair


@dataclass(frozen=True, kw_only=True)
class TrainOptions(JobOptions):
    tokens: Count = None
    """Train on this many tokens: 500k, 2M."""
    steps: Number = None
    """Train for this many steps."""
    epochs: Real = None
    """Train for this many passes over the data."""
    max_time: Annotated[str | float | None, arg(metavar="TIME")] = None
    """Fit all stages into this time: 90s, 10m, 2h. With no other bound: 8m, and more for large models."""
    batch_tokens: Count = None
    """Tokens in one step."""
    learning_rate: Real = None
    """Peak learning rate. None: in proportion to the size of the weights."""
    warmup_steps: Number = None
    """Steps over which the rate rises. None: a fiftieth of them, and at least 4."""
    weight_decay: float = 0.0
    """AdamW's decay, of matrices only."""
    max_grad_norm: float = 1.0
    """Gradients are clipped to this norm."""
    easiest: Share = None
    """Train on only this share of the data, the samples that are easiest to predict: 30%."""
    long_len: Number = None
    """Tokens in the few long samples that keep a long context alive; 0 gives none. None: by the model and device."""
    train_embeddings: Switch = "auto"
    """Train the embeddings and the output head too. auto: for a student with random weights, or 50M tokens or more."""
    train_vision: Switch = "auto"
    """Train a chat model's vision tower too. auto: unless it would take most of a CPU's time."""
    lora: Number = None
    """Train adapters of this rank, and merge them on saving; 0 trains all weights. None: only if memory is short."""
    activation_checkpointing: Switch = "auto"
    """Compute each block again in the backward pass. auto: only if memory is short."""
    parallel: Literal["auto", "ddp", "fsdp"] = "auto"
    """Under torchrun, ddp gives each process all weights, and fsdp a part. auto: fsdp only if memory is short."""
    compile: bool = False
    """Compile the blocks with torch.compile. It takes a minute or so, and on a CPU needs a C++ compiler."""
    save_every: Number = None
    """Steps between checkpoints; 0 writes none. None: every two minutes, or less often if writing is slow."""
    resume: bool = False
    """Go on with the unfinished run of the same command, if DIR.work holds one."""
    tensorboard: Folder = None
    """Write the curves of all losses to this folder."""


@dataclass(frozen=True, kw_only=True)
class FinetuneOptions(TrainOptions):
    new_head: Literal["segmenter", "pair"] | None = None
    """First make a Segmenter of a ViT (with --classes), or give a BLIP a head for statements about two images."""
    ignore_label: Number = None
    """For a new Segmenter: the number in masks that is no class. None: a class named unlabelled or void."""


@dataclass(frozen=True, kw_only=True)
class DistillOptions(TrainOptions):
    loss: Literal["forward_kl", "reverse_kl", "jsd"] = "forward_kl"
    """The divergence between the teacher's and the student's predictions."""
    temperature: float = 1.0
    """Softens both predictions."""
    jsd_beta: float = 0.5
    """The teacher's weight in the mixture of the jsd loss."""
    anti_loop: float = 1.0
    """How strongly to steer chat answers away from repeating and towards ending. 0 matches the teacher exactly."""
    soft_weight: float = 1.0
    """Weight of the divergence from the teacher's predictions."""
    hard_weight: float = 0.0
    """Weight of the cross-entropy with the data's own tokens or labels."""
    hidden_weight: Real = None
    """Weight of the loss on hidden states. None: 0 for text, and for images between 10 and 100, by the model."""
    hidden_loss: Literal["mse", "cosine", "hint"] = "mse"
    """mse and cosine compare every block's output; hint is mse on the middle block alone (FitNets)."""
    attention_weight: float = 0.0
    """Weight of the divergence between attention maps."""
    vision_weight: Real = None
    """Weight of the MSE and cosine loss on a chat model's image features. None: 1, if its vision tower is trained."""
    prompts: Sources = field(default_factory=list)
    """Prompts for the teacher to answer, or for Janus to draw: rows as in --data, or a text file with one a line."""
    own_share: Share = None
    """The share of training that is written by the teacher: 50%. None: a sixth, or more where data is short."""
    on_policy: Share = 0.0
    """The share of samples that the student finishes itself, for the teacher to correct: 25%."""
    cache: Folder = None
    """Keep the teacher's last hidden states in this folder, for later runs. None: in DIR.work, where that pays."""

    @property
    def matches_features(self) -> bool:
        return bool(self.hidden_weight or self.attention_weight or self.vision_weight)

    @property
    def can_cache(self) -> bool:
        return not self.matches_features and self.soft_weight > 0

    @property
    def needs_teacher(self) -> bool:
        """In training. Otherwise it only writes."""
        return bool(self.soft_weight or self.matches_features)


@dataclass(frozen=True, kw_only=True)
class StudentOptions(DistillOptions):
    """Of `distill`, which alone can choose how images are generated."""

    method: Literal["replay", "dafl", "noise"] = "replay"
    """For an image classifier without data: paredown's generator, DAFL as published, or plain noise to compare with."""
    one_hot_weight: Real = None
    """Weight of the generator's loss for a clear class. This and the next four are off at 0. None: by --method."""
    activation_weight: Real = None
    """Weight of its loss for strong features."""
    balance_weight: Real = None
    """Weight of its loss for equally many images of each class."""
    statistics_weight: Real = None
    """For replay: weight of its loss for the statistics that the teacher's batch norms remember."""
    disagreement_weight: Real = None
    """For replay: weight of its loss for images on which the student errs."""
    generator_rate: Real = None
    """The generator's learning rate."""
    latent_size: Number = None
    """For dafl: the size of the generator's random input."""


@dataclass(frozen=True, kw_only=True)
class CompressOptions(DistillOptions, PruneOptions):
    retrain: Literal["labels", "teacher"] = "labels"
    """After upop: train on the data's labels, as published, or distil from the original."""


@dataclass(frozen=True, kw_only=True)
class GenerateOptions(RunOptions):
    max_new_tokens: int = 256
    """Stop after this many tokens."""
    temperature: Temperature = None
    """Sample at this temperature. 0: always take the likeliest token. None: 0 for text, and 1 for a drawing."""
    system: Annotated[str | None, arg(metavar="TEXT")] = None
    """A system message."""
    raw: bool = False
    """Continue the prompt as plain text, without the chat template."""
    image: Annotated[str | None, arg(metavar="FILE")] = None
    """The image that the prompt is about."""
    output: Annotated[str | None, arg(aliases=["-o"], metavar="PICTURE.png")] = None
    """Draw the prompt, and write the picture to this file."""
    overwrite: bool = False
    """Replace that file."""
    guidance: float = GUIDANCE
    """How strongly a drawing is pulled towards its prompt. 1 is no guidance."""


@dataclass(frozen=True, kw_only=True)
class RecipeOptions(Options):
    model: Annotated[str | None, arg(metavar="MODEL")] = None
    """Use this model in place of the recipe's."""
    data: Sources = field(default_factory=list)
    """Use this data in place of the recipe's."""
    output: Annotated[str | None, arg(aliases=["-o"], metavar="DIR")] = None
    """The folder to write, in place of the recipe's."""
    set: Annotated[Sources, arg(metavar="KEY=VALUE")] = field(default_factory=list)
    """Set an option in every step that has it: --set tokens=1M."""
    overwrite: bool = False
    """Replace the output folder, if paredown wrote it."""
    quiet: bool = False
    """Show no plan and no progress."""
    resume: bool = False
    """Go on with the unfinished run of the same recipe, if DIR.work holds one."""
    copy: bool = False
    """Only copy the recipe to the current folder, or to -o."""
    list: bool = False
    """Only list the bundled recipes."""


def given(options: Options, names: Iterable[str]) -> list[str]:
    """Those of the names that are options with a value other than their default."""
    defaults: dict[str, Any] = {
        option.name: [] if option.default is MISSING else option.default for option in fields(options)
    }
    return [name for name in names if name in defaults and getattr(options, name) != defaults[name]]


def flag(name: str) -> str:
    return "--" + name.rstrip("_").replace("_", "-")
