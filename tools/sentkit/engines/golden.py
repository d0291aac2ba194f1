"""The golden outputs that an engine stores. All texts and aspects are bundled, so no post is copied into a release."""

from sentkit.data.probes import make_probe_inputs
from sentkit.runtime.aspects import ModelInput, TextPair, get_aspect, get_text
from sentkit.runtime.manifest import GoldenText, GoldenTokens, TextSettings
from sentkit.runtime.postprocess import compute_probabilities
from sentkit.runtime.runner import Runner
from sentkit.runtime.tokenizer import Tokenizer

# One short text for each rule, so that truncation does not hide a change.
_CLEANER_TEXTS = (
    "ＡＢＣ１２３！？ it’s “fine” … ok — yes",
    "Tab\tand\nnewline \u3000 and  Spaces UPPER Café",
    "𝐛𝐨𝐥𝐝 ① ㈱ ﬁne ™ (´･ω･`)",
    "ze\u200bro so\x01me \ufeffbom ❤\ufe0f 👍🏽 lovely♡ wonderful🇬🇧",
    "wow!!!!!! what?!?!?! 好。。。。。 well.....",
    'a<br/>b <a href="x">link</a> <img alt="[笑]"> 1 < 2',
    "fish &amp; chips &amp;lt;3 &#33; &nbsp;end",
    "see https://example.com/a?b=1 和http://t.cn/A6x好 www.example.com",
    "t.co/abc pic.twitter.com/xyz mail a.b@example.com now",
    "RT @user: hi @name_1 a@b #Happy #1 day#two",
    "好//@小明:差 回复@小红:不 @abc好 @星河咖啡太难喝了气死我了真是的 @_@ 好",
    "#话题# [超话] 转发微博 轉發微博 O网页链接",
    "好展开全文c 差收起全文d 行...全文",
    "這個東西很難吃，後來還漲價",
    "paid 1,234.50 for 3 on B12 花了20元",
    "a [SEP] b [MASK] <pad> c </s> <mask>",
    "not very good 不是很好 [开心] don't",
    "转发微博//@小明:转发微博",
    "@小明 好 @小明太差了 @.@so 别转发微博 网页链接坏了",
    '<img alt="so sad"> &notgood; me@home.Great t.cn/A6x12345ok',
)
# One for each rule of a pair: the mentions that are kept, the occurrences that are marked, and truncation.
_CLEANER_PAIRS = (
    TextPair("@NorthAir lost it, @other_air did not", "North Air"),
    TextPair("@NorthAirHelp and @BA, not @BAKERY", "@northair"),
    TextPair("@BA not @BAKERY, ba", "BA"),
    TextPair("Prices, the PRICE, overpriced", "price"),
    TextPair("the prices, overpriced", "price"),
    TextPair("@星河咖啡 的服務很好，服务员不好", "服務"),
    TextPair("see https://example.com/a", "https://example.com/a"),
    TextPair("ok", "a b " * 60),
)
_MAX_PHRASES = 8


def compute_golden_texts(runner: Runner, tokenizer: Tokenizer) -> tuple[GoldenText, ...]:
    """Return the probabilities that `runner` computes for the probe texts."""
    texts = make_probe_inputs(6, runner.manifest.text)
    probabilities = compute_probabilities(runner.manifest, runner.compute_logits(tokenizer(texts))).tolist()
    return tuple(
        GoldenText(text=get_text(text), aspect=get_aspect(text), probabilities=row)
        for text, row in zip(texts, probabilities, strict=True)
    )


def compute_golden_tokens(settings: TextSettings, tokenizer: Tokenizer) -> tuple[GoldenTokens, ...]:
    """Return the token ids of texts that exercise every cleaner rule, the phrases in `settings`, and truncation."""
    phrases = [*list(settings.cleaner.replacements)[:_MAX_PHRASES], *settings.cleaner.stop_words[:_MAX_PHRASES]]
    phrases += settings.cleaner.protected_tokens[:_MAX_PHRASES]
    rule_texts = [*_CLEANER_TEXTS, *(f"{phrase} {phrase.upper()} a{phrase} 不{phrase}" for phrase in phrases)]
    texts: list[ModelInput] = (
        [*(TextPair(text, "it") for text in rule_texts), *_CLEANER_PAIRS] if settings.aspect else [*rule_texts]
    )
    texts.append(make_probe_inputs(6, settings)[-1])
    tokens = tokenizer(texts)
    return tuple(
        GoldenTokens(
            text=get_text(text), aspect=get_aspect(text), token_ids=tokens[index : index + 1].flatten_ids().tolist()
        )
        for index, text in enumerate(texts)
    )
