tokens:
  tokenizer: word
  ngram: 1
  vocab_size: 5000
model:
  hidden_size: 32
  dropout: 0.1
embedding_lr: 1e-3
head_lr: 1e-3
batch_size: 64
