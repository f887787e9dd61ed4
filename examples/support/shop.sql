CREATE TABLE orders (id INTEGER PRIMARY KEY, customer TEXT, item TEXT, status TEXT, age_days INTEGER);

INSERT INTO orders VALUES
    (101, 'customer-1', 'kettle', 'delivered', 6),
    (102, 'customer-1', 'teapot', 'delivered', 12),
    (103, 'customer-2', 'frying pan', 'delivered', 45),
    (104, 'customer-3', 'knife block', 'pending', 1),
    (105, 'customer-4', 'salad bowl', 'shipped', 3);
