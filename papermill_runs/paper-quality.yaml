# Figure 3, and the funnels of Tables 4 and 5. AfriNLLB is scored only for the figure.
extends: paper
description: How do the sources score beside human translations?
train_on: [open-source, synthetic, afrinllb]
mixes:
  afrinllb:
    sources: [{use: afrinllb, languages: africa}]
    select: {by: z, threshold: null}
train: null
evaluate: null
