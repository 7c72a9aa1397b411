# Figure 5. The synthetic run is shared with paper-selections.
extends: paper
description: What does each mix give on its own?
evaluate: {groups: [africa-iid]}

sweep:
  afrinllb: {labels: {source: afrinllb}, train_on: [afrinllb]}
  human: {labels: {source: human}, train_on: [human]}
  instruct: {labels: {source: instruct}, train_on: [afri-instruct, general-instruct]}
  open-source: {labels: {source: open-source}, train_on: [open-source]}
  synthetic: {labels: {source: synthetic}, train_on: [synthetic]}
