task: task.py:Dialects
base: base.yaml
objective: {metric: accuracy, mode: max}

space:
  allocate|embedding_lr: {lognormal: [-5.5, 1.2]}
  allocate|head_lr: {loguniform: [1e-4, 3e-2]}
  allocate|hidden_size: {quniform: [16, 64, 8]}
  allocate|dropout: {normal: [0.3, 0.2], low: 0, high: 0.8}
  nested|tokens:
    choice:
      - allocate|tokenizer: word
        allocate|vocab_size: {int: [1000, 20000]}
      - allocate|tokenizer: char
        nested|grams:
          choice:
            - allocate|ngram: 1
            - allocate|ngram: {int: [2, 5]}
              allocate|vocab_size: {logint: [2000, 40000]}

runs:
  - {name: baseline}

search: {trials: 30}
loop: {length: 10 epochs}
