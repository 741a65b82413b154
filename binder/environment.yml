channels:
  - conda-forge
dependencies:
  - python=3.15
  - pip
  - jupyterlab>=4.7
  - nodejs=26
