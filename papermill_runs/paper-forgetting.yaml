# Figures 7 and 9. The run with the mix is the final 2B model, and is shared with the `paper` recipe.
extends: paper
description: Does the Asia-Europe mix keep the student from forgetting?

sweep:
  with: {labels: {asia_europe: with}}
  without: {labels: {asia_europe: without}, train_on: [synthetic, afri-instruct, general-instruct]}
