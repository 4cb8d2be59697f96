# For GitHub Actions, as .github/workflows/eval.yml. Your requirements.txt names Runtree.
name: eval
on:
  pull_request:
    paths: ["agents/**"]
jobs:
  eval:
    runs-on: ubuntu-latest
    env:
      RUNTREE_SERVER: runtree.example:443
      RUNTREE_TLS: system
      RUNTREE_TOKEN: ${{ secrets.RUNTREE_TOKEN }}
      OPENAI_API_KEY: ${{ secrets.OPENAI_API_KEY }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install -r requirements.txt
      - run: runtree eval --agent support --since 7d --scorer names_the_order --max-cost-micros 2000000
