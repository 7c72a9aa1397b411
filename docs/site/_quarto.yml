# build.py adds the sidebar's contents.
project:
  type: website
  render: [index.md, CHANGELOG.md, docs/*.md, paper_figures/figures.md, nbs/tutorial/*.ipynb, "nbs/[0-9]*/*.ipynb"]

website:
  title: afrislm
  search: true
  page-navigation: true
  sidebar:
    style: docked
    collapse-level: 1

format:
  html:
    theme: cosmo
    toc: true
    fontsize: 15px
    # GitHub's anchors and lists, so that the manual reads the same in both.
    from: markdown+gfm_auto_identifiers+lists_without_preceding_blankline-citations-smart
    html-math-method: mathml
    grid:
      body-width: 1100px
