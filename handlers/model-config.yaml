batchSize: 8
maxBatchDelay: 50
