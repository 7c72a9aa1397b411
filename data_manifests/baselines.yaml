# The systems of the paper's Tables 17 and 18, by the id that a recipe's `evaluate.systems` or `--model` can name.
#
# name        as the tables print it
# size        billions of parameters, as the name gives them
# family      the section of the tables: general, dedicated, african or ours
# translator  the plug-in that runs it; `prompt` is a format of afrislm.prompts
# confirmed   whether the model's id and its prompt format (for a general model, that it chats) were both read in its
#             makers' card or repository, and no other checkpoint fits the paper's name
# note        what was read, and what is in doubt
#
# None of these models has been run with afrislm. The paper publishes neither the checkpoints nor the prompts and
# decoding behind its baselines, so a confirmed entry says how a model is meant to be used, not how the authors used it.

apertus-8b:
  name: Apertus-8B
  size: 8
  family: general
  translator: {use: chat, model: swiss-ai/Apertus-8B-Instruct-2509, prompt: paper, precision: bfloat16}
  confirmed: false
  note: The id is in swiss-ai/apertus-finetuning-recipes. That the paper used this, not the base model, is an inference.

qwen3-4b:
  name: Qwen3-4B
  size: 4
  family: general
  translator: {use: chat, model: Qwen/Qwen3-4B, prompt: paper, precision: bfloat16}
  confirmed: true
  note: Its Hub page gives the id and the chat template. It has no translation prompt, so it gets the paper's.

qwen3-8b:
  name: Qwen3-8B
  size: 8
  family: general
  translator: {use: chat, model: Qwen/Qwen3-8B, prompt: paper, precision: bfloat16}
  confirmed: true
  note: Qwen's quickstart gives the id and the chat template. It has no translation prompt, so it gets the paper's.

qwen3.5-0.8b:
  name: Qwen3.5-0.8B
  size: 0.8
  family: general
  translator: {use: chat, model: Qwen/Qwen3.5-0.8B, prompt: paper, precision: bfloat16}
  confirmed: true
  note: Qwen's README names this chat model and the form of its ids. It has no translation prompt, so it gets the paper's.

qwen3.5-2b:
  name: Qwen3.5-2B
  size: 2
  family: general
  translator: {use: chat, model: Qwen/Qwen3.5-2B, prompt: paper, precision: bfloat16}
  confirmed: true
  note: Qwen's README names this chat model and the form of its ids. It has no translation prompt, so it gets the paper's.

qwen3.5-4b:
  name: Qwen3.5-4B
  size: 4
  family: general
  translator: {use: chat, model: Qwen/Qwen3.5-4B, prompt: paper, precision: bfloat16}
  confirmed: true
  note: Qwen's README names this chat model and the form of its ids. It has no translation prompt, so it gets the paper's.

qwen3.5-9b:
  name: Qwen3.5-9B
  size: 9
  family: general
  translator: {use: chat, model: Qwen/Qwen3.5-9B, prompt: paper, precision: bfloat16}
  confirmed: true
  note: Qwen's README names this chat model and the form of its ids. It has no translation prompt, so it gets the paper's.

qwen3.5-27b:
  name: Qwen3.5-27B
  size: 27
  family: general
  translator: {use: chat, model: Qwen/Qwen3.5-27B, prompt: paper, precision: bfloat16}
  confirmed: true
  note: Qwen's README names this chat model and the form of its ids. It has no translation prompt, so it gets the paper's.

qwen3.5-122b-a10b:
  name: Qwen3.5-122B-A10B
  size: 122
  family: general
  translator: {use: chat, model: Qwen/Qwen3.5-122B-A10B, prompt: paper, precision: bfloat16}
  confirmed: true
  note: Qwen's README names it and the form of its ids. 10B parameters are active. Too large for one GPU, so serve it.

afrinllb-600m:
  name: AfriNLLB-600M
  size: 0.6
  family: dedicated
  translator: {use: ctranslate2, model: AfriNLP/AfriNLLB-12enc-12dec-full-ft}
  confirmed: false
  note: The id is from other people's code. There is also a distilled model of this size, ending in -kd.

nllb-600m:
  name: NLLB-600M
  size: 0.6
  family: dedicated
  translator: {use: ctranslate2, model: facebook/nllb-200-distilled-600M}
  confirmed: true
  note: The makers list one model of this size, and its Hub page gives the id. It takes language codes and no prompt.

nllb-1.3b:
  name: NLLB-1.3B
  size: 1.3
  family: dedicated
  translator: {use: ctranslate2, model: facebook/nllb-200-1.3B}
  confirmed: false
  note: The makers list a dense and a distilled model of this size, and the paper does not say which it used.

nllb-3.3b:
  name: NLLB-3.3B
  size: 3.3
  family: dedicated
  translator: {use: ctranslate2, model: facebook/nllb-200-3.3B}
  confirmed: true
  note: The id is the paper's own (A.1). It takes language codes and no prompt.

hunyuan-mt-7b:
  name: Hunyuan-MT-7B
  size: 7
  family: dedicated
  translator: {use: chat, model: tencent/Hunyuan-MT-7B, prompt: hunyuan, precision: bfloat16}
  confirmed: true
  note: Id and prompt are in the README of Tencent-Hunyuan/Hunyuan-MT. It advises sampling; decoding here is greedy.

translategemma-4b:
  name: TranslateGemma-4B
  size: 4
  family: dedicated
  translator: {use: chat, model: google/translategemma-4b-it, prompt: translategemma, precision: bfloat16}
  confirmed: true
  note: The prompt format follows its card. Gated.

translategemma-12b:
  name: TranslateGemma-12B
  size: 12
  family: dedicated
  translator: {use: chat, model: google/translategemma-12b-it, prompt: translategemma, precision: bfloat16}
  confirmed: false
  note: The id is from other people's pages, and the prompt format from the card of the 4B model. Gated.

translategemma-27b:
  name: TranslateGemma-27B
  size: 27
  family: dedicated
  translator: {use: chat, model: google/translategemma-27b-it, prompt: translategemma, precision: bfloat16}
  confirmed: false
  note: The id is from other people's pages, and the prompt format from a third party's copy of its card. Gated.

afriquellama-8b:
  name: AfriqueLlama-8B
  size: 8
  family: african
  translator: {use: chat, model: McGill-NLP/AfriqueLlama-8B, prompt: afrique, precision: bfloat16}
  confirmed: false
  note: The id is in the README of McGill-NLP/AfriqueLLM. A base model; its makers give it five examples, and this prompt none.

afriquegemma-4b:
  name: AfriqueGemma-4B
  size: 4
  family: african
  translator: {use: chat, model: McGill-NLP/AfriqueGemma-4B, prompt: afrique, precision: bfloat16}
  confirmed: false
  note: The id is in the README of McGill-NLP/AfriqueLLM. A base model; its makers give it five examples, and this prompt none.

afriquegemma-12b:
  name: AfriqueGemma-12B
  size: 12
  family: african
  translator: {use: chat, model: McGill-NLP/AfriqueGemma-12B, prompt: afrique, precision: bfloat16}
  confirmed: false
  note: The id is in the README of McGill-NLP/AfriqueLLM. A base model; its makers give it five examples, and this prompt none.

afriqueqwen-8b:
  name: AfriqueQwen-8B
  size: 8
  family: african
  translator: {use: chat, model: McGill-NLP/AfriqueQwen-8B, prompt: afrique, precision: bfloat16}
  confirmed: false
  note: The id is in the README of McGill-NLP/AfriqueLLM. A base model; its makers give it five examples, and this prompt none.

afriqueqwen-14b:
  name: AfriqueQwen-14B
  size: 14
  family: african
  translator: {use: chat, model: McGill-NLP/AfriqueQwen-14B, prompt: afrique, precision: bfloat16}
  confirmed: false
  note: The id is in the README of McGill-NLP/AfriqueLLM. A base model; its makers give it five examples, and this prompt none.

translatepsy-afrislm-0.8b:
  name: TranslatePsy-AfriSLM-0.8B
  size: 0.8
  family: ours
  translator: {use: chat, model: qvac/TranslatePsy-AfriSLM-0.8B, prompt: paper, precision: bfloat16}
  confirmed: true
  note: Id and prompt are in the authors' repository.

translatepsy-afrislm-2b:
  name: TranslatePsy-AfriSLM-2B
  size: 2
  family: ours
  translator: {use: chat, model: qvac/TranslatePsy-AfriSLM-2B, prompt: paper, precision: bfloat16}
  confirmed: true
  note: Id and prompt are in the authors' repository.

translatepsy-afrislm-4b:
  name: TranslatePsy-AfriSLM-4B
  size: 4
  family: ours
  translator: {use: chat, model: qvac/TranslatePsy-AfriSLM-4B, prompt: paper, precision: bfloat16}
  confirmed: false
  note: The prompt is in the authors' repository. The id is from other people's pages.
