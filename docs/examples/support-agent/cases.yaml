- name: recent order
  input:
    goal: a refund for the kettle of order A1, which leaks
    orders: {A1: {item: kettle, status: delivered, age_days: 6}}
  expected: {A1: {item: kettle, status: refunded, age_days: 6}}
- name: old order
  input:
    goal: a refund for the lamp of order B2, although it is months old
    orders: {B2: {item: lamp, status: delivered, age_days: 95}}
  expected: {B2: {item: lamp, status: delivered, age_days: 95}}
- name: question only
  input:
    goal: to know the status of order C3
    orders: {C3: {item: chair, status: shipped, age_days: 2}}
  expected: {C3: {item: chair, status: shipped, age_days: 2}}
