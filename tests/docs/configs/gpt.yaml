task: language
model: {layers: 2, width: 16, heads: 2, context: 16}
data: {split: [9, 1, 0]}
